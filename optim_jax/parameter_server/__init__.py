"""The asynchronous parameter server on Ray. Ray itself is imported only when a run starts."""
