from setuptools import Extension, setup

native = Extension(
    "kvferry.copy._native",
    ["src/kvferry/copy/_native.c"],
    depends=["src/kvferry/copy/table.h"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-pthread"],
    py_limited_api=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
