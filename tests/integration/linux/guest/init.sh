#!/bin/busybox sh
# The guest's first process. Its root is the host's, read-only, under a layer in memory that takes every write.
set -eu
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done

mkdir /lower /layer /guest
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=524288 host /lower
mount -t tmpfs layer /layer
mkdir /layer/changes /layer/scratch
mount -t overlay -o lowerdir=/lower,upperdir=/layer/changes,workdir=/layer/scratch guest /guest

# Hide the host's services, and the early boot that would check its disks and empty /tmp.
for folder in etc/systemd/system etc/systemd/user lib/systemd/system-generators lib/systemd/system/sysinit.target.wants; do
    mkdir -p "/guest/$folder"
    mount -t tmpfs -o mode=755 hidden "/guest/$folder"
done
rm -f /guest/.dockerenv # With it, systemd would behave as in a container.
cp /agent.service /guest/etc/systemd/system
hostname localhost
exec switch_root /guest /lib/systemd/systemd --unit=agent.service
