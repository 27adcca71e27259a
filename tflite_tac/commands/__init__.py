"""One library function for each command, joining the layers below."""
