"""Finds the packages. Everything else is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

# kernels/ is named apart, because a checkout on Windows may not have the link fastpref/kernels.
kernels = ["fastpref.kernels", *(f"fastpref.kernels.{name}" for name in find_namespace_packages("kernels"))]
setup(packages=[*find_packages(include=["fastpref", "fastpref.*"]), *kernels])
