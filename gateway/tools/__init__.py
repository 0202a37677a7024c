"""The commands beside `serve`. Serving code never imports them."""
