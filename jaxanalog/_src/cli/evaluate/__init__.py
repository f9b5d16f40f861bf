"""`jaxanalog evaluate`: a Hugging Face model on simulated chips, without code."""
