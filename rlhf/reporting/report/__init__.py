"""`rlhf report`: one offline HTML page that shows or compares runs. It imports no PyTorch."""
