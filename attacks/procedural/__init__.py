"""Pictures made with no data that look enough like photographs to clone a victim."""
