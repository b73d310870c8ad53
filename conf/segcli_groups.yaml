# Only the chosen groups contribute. A model's defaults are in its own file, and all others in segcli/config/.
defaults:
  - model: null
  - loss: null
  - data: null
  - experiment: null
  - _self_
