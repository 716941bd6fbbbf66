"""A data node: one supervisor process, and below it the processes that run the user's code.

    supervisor -- fork server -- template -- workers
                                     '------ template of a changed dataset -- workers

The two kinds of process share only the commands in `shared`.
"""
