"""The links of the one chain that every step passes. `covey.runtime.chain` orders them."""
