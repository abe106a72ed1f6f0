# Adds the gradient scan to spikeguard_engine.
