"""Why a run does badly."""
