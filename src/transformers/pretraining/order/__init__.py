"""An order of rows, and noise for them, that depends on neither the processes, the micro-batch nor the workers."""
