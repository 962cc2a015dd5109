from setuptools import Extension, setup

native = Extension(
    "kvferry.native._native",
    ["csrc/module.c"],
    depends=["csrc/checks.h", "csrc/crew.h", "csrc/job.h", "csrc/plan.h", "csrc/stream.h"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-pthread"],
    py_limited_api=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
