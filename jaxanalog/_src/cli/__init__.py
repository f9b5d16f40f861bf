"""The `jaxanalog` command: from a config file to a trained network and its report."""
