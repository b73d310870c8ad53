# The classes in the model's order. Delete this line to keep segcli from replacing the file.
names:
- "background"
- "stripes"
- "dots"
- "checks"
