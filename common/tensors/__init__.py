"""The layout of fragments, the codecs and their CPU kernels. Imports only `errors`."""
