from autodeploy.triton_backend import TritonPythonModel  # noqa: F401
