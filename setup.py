from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = sorted(Path("csrc").rglob("*.cpp"))  # the binding is first, as Python.h must be


class BuildAsOneUnit(build_ext):
    """Most of a file's time goes into the standard headers, so one unit builds several times sooner."""

    def build_extension(self, extension):
        unit = Path(self.build_temp) / "kvferry_core.cpp"
        unit.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text("".join(f'#include "{source.relative_to("csrc")}"\n' for source in SOURCES))
        extension.sources = [str(unit)]
        super().build_extension(extension)


native = Extension(
    "kvferry.native._native",
    [str(source) for source in SOURCES],
    include_dirs=["csrc"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-fno-plt", "-pthread", "-fvisibility=hidden"],
    extra_link_args=["-pthread"],
    libraries=["dl"],
    py_limited_api=True,
)
setup(
    ext_modules=[native],
    cmdclass={"build_ext": BuildAsOneUnit},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
