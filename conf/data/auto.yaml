# Layout, classes and splits come from the files. docs/data.md lists every key.
layout: auto
