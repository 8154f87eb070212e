"""OpenAI's request and reply forms, which the server and batch files share."""
