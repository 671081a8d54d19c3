"""Commands on a node. `foreman` and `spool` decide, with no I/O; `runner` carries out."""
