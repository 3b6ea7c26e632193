"""Worker processes that finish, or say why not."""
