"""Small filters of stride 1 on Hopper, with a tile and its border held in shared memory."""
