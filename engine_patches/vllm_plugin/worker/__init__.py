"""The plugin's part of each vLLM worker: drafts onto the device, the sampler and the graphs."""
