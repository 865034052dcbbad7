"""containerrun. The command line and the files are the public interface; these modules are internal."""
