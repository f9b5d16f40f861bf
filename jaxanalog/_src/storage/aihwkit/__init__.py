"""The configs of aihwkit 1.2, translated."""
