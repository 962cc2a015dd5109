// A vendor's library, loaded at run time so that the build needs none. It is never unloaded.
#pragma once

#include <dlfcn.h>

#include "common.h"

namespace kvferry {

class Library {
public:
    // Throws Fault if it is missing.
    explicit Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
        if (!handle_) throw fault("BackendError", "cannot load ", dlerror());
    }

    // A function that returns a status. Throws Fault if the library lacks it.
    template <typename... Arguments>
    struct Function {
        Function(const Library& library, const char* symbol)
            : name(symbol), address(reinterpret_cast<int (*)(Arguments...)>(dlsym(library.handle_, symbol))) {
            if (!address) throw fault("BackendError", "cannot find ", dlerror());
        }
        int operator()(Arguments... arguments) const { return address(arguments...); }

        const char* name;
        int (*address)(Arguments...);
    };

private:
    void* handle_;
};

}  // namespace kvferry
