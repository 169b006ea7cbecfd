"""The judge. `client`, `source` and `verdict` import no torch; the rest runs under the fork server."""
