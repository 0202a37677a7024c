"""The vLLM plugin on the official wheel. `test_exactness` and `test_endpoint` cover it too."""
