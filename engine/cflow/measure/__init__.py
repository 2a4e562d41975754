"""What is observed on this computer: bandwidth, speed, quality and peers."""
