"""The Pykka actors, and the handles that an app holds to them."""
