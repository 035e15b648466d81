"""The Stats tab and the HTTP routes. Their dependencies are imported only when an app adds one."""
