"""Declares the compiled files. In pyproject.toml, setuptools calls that experimental."""

from tempfile import TemporaryDirectory

from setuptools import Extension, setup

extensions = [
    Extension(
        f"trainmon.listener.{folder}.{name}",
        [f"listener/{folder}/{name}.c"],
        # Python's own -fwrapv keeps the compiler from loading neighbouring values together.
        extra_compile_args=["-O3", "-fopenmp-simd", "-fno-wrapv"],
        optional=True,  # Without a C compiler the install goes on, and Python does its work.
    )
    for folder, name in (
        ("base", "_rows"),
        ("delivery", "_steady"),
        ("stats", "_moments"),
        ("tensors", "_norms"),
    )
]
# setuptools never cleans build/, and would ship the modules that an older checkout left there.
with TemporaryDirectory() as build:
    setup(ext_modules=extensions, options={"build": {"build_base": build}})
