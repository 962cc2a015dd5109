# Builds the core's own tests, which need no Python. A flavour is a folder with a compiler and its flags.
NATIVE := build/native
CLANG ?= clang++
CORE_FILES := $(shell find csrc -type f)
CORE_SOURCES := $(sort $(filter %.cpp,$(CORE_FILES)))
PROTOCOL_SOURCES := $(filter csrc/planning/% csrc/protocol/% csrc/staging/% csrc/copy/host_loop.cpp,$(CORE_SOURCES))
TEST_HEADERS := $(shell find tests/native -name '*.h')
NATIVE_FLAGS := -std=c++17 -Wall -Wextra -pthread -Icsrc -Itests/native

# With -fPIC no call of the core is inlined, so that an object with a planted fault can replace any function.
$(NATIVE)/plain/%: COMPILE = $(CXX) $(NATIVE_FLAGS) -O1 -fPIC
$(NATIVE)/asan/%: COMPILE = $(CLANG) $(NATIVE_FLAGS) -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS \
	-fsanitize=address,undefined -fno-sanitize-recover=all
$(NATIVE)/tsan/%: COMPILE = $(CLANG) $(NATIVE_FLAGS) -O1 -gline-tables-only -fsanitize=thread
$(NATIVE)/asan/core.o: COVERAGE = -fsanitize=fuzzer-no-link
$(NATIVE)/asan/fuzz_peer: LINK = -fsanitize=fuzzer

# Most of a file's time goes into the standard headers, so the core is compiled as one unit.
as_one_unit = printf '\#include "%s"\n' $(patsubst csrc/%,%,$(1))

$(NATIVE)/plain/core.o: $(CORE_FILES)
	@mkdir -p $(@D)
	@$(call as_one_unit,$(PROTOCOL_SOURCES)) >$(@D)/unit.cpp
	$(COMPILE) -c $(@D)/unit.cpp -o $@

$(NATIVE)/asan/core.o $(NATIVE)/tsan/core.o: $(CORE_FILES)
	@mkdir -p $(@D)
	@$(call as_one_unit,$(filter-out csrc/binding/%,$(CORE_SOURCES))) >$(@D)/unit.cpp
	$(COMPILE) $(COVERAGE) -c $(@D)/unit.cpp -o $@

define flavour
$(NATIVE)/$(1)/%.o: tests/native/%.cpp $(TEST_HEADERS) $(filter %.h,$(CORE_FILES))
	@mkdir -p $$(@D)
	$$(COMPILE) -c $$< -o $$@

$(NATIVE)/$(1)/%: $(NATIVE)/$(1)/%.o $(NATIVE)/$(1)/core.o
	$$(COMPILE) $$(LINK) $$^ -o $$@ -ldl
endef
$(foreach name,plain asan tsan,$(eval $(call flavour,$(name))))

.PRECIOUS: $(foreach name,plain asan tsan,$(NATIVE)/$(name)/%.o)

FUZZ := $(NATIVE)/asan/fuzz_peer -max_len=8192 -timeout=20 -artifact_prefix=$(NATIVE)/ \
	-verbosity=0 -print_funcs=0 -print_final_stats=1

$(NATIVE)/fuzz-seeds: $(NATIVE)/asan/fuzz_peer
	rm -rf $@
	mkdir $@
	$< --write-seeds=$@

# The whole extension as setup.py compiles it, since some warnings need the optimiser.
PYTHON_HEADERS = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')

$(NATIVE)/strict.o: $(CORE_FILES)
	@mkdir -p $(@D)
	@$(call as_one_unit,$(CORE_SOURCES)) >$(@D)/strict.cpp
	$(CXX) $(NATIVE_FLAGS) -Werror -O2 -DPy_LIMITED_API=0x030B0000 -isystem $(PYTHON_HEADERS) -c $(@D)/strict.cpp -o $@
