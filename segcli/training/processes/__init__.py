"""Starting, joining and stopping the processes of a run."""
