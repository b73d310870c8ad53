"""One module for each model. Its card in `conf/model` names its class."""
