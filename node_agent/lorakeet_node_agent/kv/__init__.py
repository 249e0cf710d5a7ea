"""The tier store of both engines: RAM, the disks and how blocks move, with no torch."""
