"""The implementation, in twelve rooms. `docs/architecture.md` has their order."""
