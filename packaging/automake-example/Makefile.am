include oxfab/Makefile.am-compat
