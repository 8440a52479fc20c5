"""The one way through a model: any batch becomes a request, the request a plan of passes, and one loop runs them."""
