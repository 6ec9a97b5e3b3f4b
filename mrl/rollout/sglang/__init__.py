"""The engine that drives SGLang servers over HTTP."""
