# Only the chosen groups contribute. Every default lives in the schema, segcli/config/.
defaults:
  - model: null
  - loss: null
  - data: null
  - experiment: null
  - _self_
