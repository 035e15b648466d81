"""`gpu-dash status`: says whether Spaces and apps are working, and if not, why."""
