"""What `private_tmp` needs: a folder for each attempt, and the removal of its files and shared memory."""
