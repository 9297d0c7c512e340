"""The middleware that every step passes through. `covey.runtime.chain` sets the order."""
