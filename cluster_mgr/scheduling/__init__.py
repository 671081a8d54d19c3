"""What a cluster manager decides with: its view of nodes, its pending requests and fair shares. Free of I/O."""
