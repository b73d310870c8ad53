"""`segcli label`. Painting and saving need no torch: only `learner` and `outliner` import it."""
