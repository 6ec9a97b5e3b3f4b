"""Reading datasets, chat templates and the stream of prompts."""
