"""The product version, which the build and every manifest record."""

__version__ = "0.7.0"
