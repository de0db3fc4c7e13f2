"""Writing an output safely: destination checks, staging, the resume journal and atomic publishing."""
