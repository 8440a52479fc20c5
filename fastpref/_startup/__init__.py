"""A folder for PYTHONPATH. Whatever stands here can be imported by its bare name, so keep it to one module."""
