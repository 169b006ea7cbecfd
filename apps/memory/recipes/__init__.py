"""Memory that executes. `client` imports no torch; the rest runs in the judge's sandbox."""
