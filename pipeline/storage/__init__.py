"""The versioned formats that tallyveil stores."""
