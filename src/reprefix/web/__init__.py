"""What both servers share: who is calling, limits on a connection, metrics, and running an app."""
