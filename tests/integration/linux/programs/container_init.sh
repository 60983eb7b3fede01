# The first process of a container. It outlives its command, so that what the command leaves behind can be seen.
set -e
mount -t tmpfs none /run/systemd
umount /sys/fs/cgroup
mount -t cgroup2 none /sys/fs/cgroup
mount -o remount,bind,ro /sys/fs/cgroup
"$@" || code=$?
while grep -qsz ^TRIAL= /proc/[0-9]*/environ; do sleep 1; done
exit "${code:-0}"
